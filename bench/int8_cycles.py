"""The cycles that llvm-mca predicts for the inner loops of the installed extension, 8-bit beside floating point.

    python bench/int8_cycles.py --mca llvm-mca-22

It needs objdump, and an llvm-mca that models Zen 4 and Sapphire Rapids: version 17 or later. Of the loops that load
their operands, each instruction's is the one with the greatest share of that instruction.
"""

import argparse
import re
import subprocess

from kt_kernel import _core
from kt_kernel.base._printing import print_table

# A name, the instruction, and its multiply-adds. Each 8-bit loop follows the one that it replaces.
ZMM = (("vdpbf16ps", r"vdpbf16ps .*zmm", 32), ("vpdpbusd", r"vpdpbusd .*zmm", 64))
ZMM_INT16 = (("vpdpwssd", r"vpdpwssd .*zmm", 32), ZMM[1])
YMM = (("vpdpwssd, 256 bits", r"vpdpwssd .*ymm", 16), ("vpdpbusd, 256 bits", r"vpdpbusd .*ymm", 32))
TILES = (("tdpbf16ps", "tdpbf16ps", 8192), ("tdpbssd", "tdpbssd", 16384))
CASES = (
    ("znver4", ZMM),
    ("sapphirerapids", ZMM),
    ("sapphirerapids", ZMM_INT16),
    ("sapphirerapids", TILES),
    ("icelake-server", ZMM_INT16),
    ("alderlake", YMM),
)
ITERATIONS = 200
LONGEST_LOOP = 400


def output_of(*command: str, given: str = "") -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def loops() -> list[str]:
    """The instructions from the target of each backward jump up to it, without jumps and padding."""
    lines = re.findall(r"^ *(\w+):\t([^#<\n]*)", output_of("objdump", "-d", "--no-show-raw-insn", _core.__file__), re.M)
    places = {address: place for place, (address, _) in enumerate(lines)}
    found = []
    for place, (_, text) in enumerate(lines):
        if text.startswith("j") and 0 < place - (first := places.get(text.split()[-1], place)) < LONGEST_LOOP:
            found.append("\n".join(t for _, t in lines[first:place] if not re.search(r"^(j|call)|nop|xchg +%ax", t)))
    return [loop for loop in found if re.search(r"(vpbroadcastd|tileloadd\w*) \S*\(", loop)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mca", default="llvm-mca")
    mca, candidates, rows = parser.parse_args().mca, loops(), []
    for cpu, pair in CASES:
        rates = []
        for name, pattern, multiply_adds in pair:
            loop = max(candidates, key=lambda loop, of=pattern: len(re.findall(of, loop)) / len(loop.splitlines()))
            report = output_of(
                mca, f"-mcpu={cpu}", f"-iterations={ITERATIONS}", "-all-views=0", "-summary-view", given=loop
            )
            cycles = int(report.partition("Total Cycles:")[2].split()[0]) / ITERATIONS
            count = len(re.findall(pattern, loop))
            rates.append(count * multiply_adds / cycles)
            sizes = f"{count} of {len(loop.splitlines())}"
            rows.append((cpu, name, sizes, f"{cycles:.1f}", f"{rates[-1]:.1f}", f"{rates[-1] / rates[0]:.2f}"))
    print_table(("model", "loop", "instructions", "cycles", "multiply-adds a cycle", "speed"), rows, text_columns=2)


if __name__ == "__main__":
    main()
