#include "runtime/cpu.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace kt {
namespace {

constexpr int kTileConfigState = 17;
constexpr int kTileDataState = 18;

void read_cache(int size_name, int ways_name, Cache& cache) {
  const Cache reported{sysconf(size_name), sysconf(ways_name)};
  if (reported.bytes > 0 && reported.ways > 0) cache = reported;
}

#ifdef __x86_64__

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// XGETBV exists wherever AVX is usable.
AmxReport read_amx_report() {
  unsigned low = 0;
  unsigned high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  const Cpuid palette(0x1d, 1);
  return {Cpuid(7, 0).edx, std::uint64_t{high} << 32 | low, Cpuid(0x1d, 0).eax, palette.ebx, palette.ecx};
}

void read_features(Cpu& cpu) {
  constexpr unsigned kZen3And4 = 0x19 - 0xf;  // the extended family; only Zen 4 has AVX-512
  cpu.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx512 = cpu.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  cpu.avx512_bf16 = cpu.avx512 && __builtin_cpu_supports("avx512bf16");
  cpu.amx = cpu.avx512_bf16 && offers_amx(read_amx_report());
  cpu.avx_vnni = cpu.avx2 && (Cpuid(7, 1).eax >> 4 & 1) != 0;  // Clang 14 has no name for this feature
  cpu.avx512_vnni = cpu.avx512 && __builtin_cpu_supports("avx512vnni");
  cpu.amx_int8 = cpu.amx && (Cpuid(7, 0).edx >> 25 & 1) != 0;
  cpu.intel = __builtin_cpu_is("intel");
  cpu.zen4 = cpu.avx512_bf16 && __builtin_cpu_is("amd") && (Cpuid(1, 0).eax >> 20 & 0xff) == kZen3And4;
}

#else

void read_features(Cpu& /*cpu*/) {}

#endif

}  // namespace

const Cpu& this_cpu() {
  static const Cpu known = [] {
    Cpu cpu;
    read_features(cpu);
    read_cache(_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL1_DCACHE_ASSOC, cpu.l1);
    read_cache(_SC_LEVEL2_CACHE_SIZE, _SC_LEVEL2_CACHE_ASSOC, cpu.l2);
    return cpu;
  }();
  return known;
}

bool offers_amx(const AmxReport& report) {
  constexpr std::uint32_t kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr std::uint64_t kStates = 1U << kTileConfigState | 1U << kTileDataState;
  return (report.features & kBf16AndTiles) == kBf16AndTiles && (report.saved_state & kStates) == kStates &&
         report.last_palette >= 1 && report.tiles_and_bytes >> 16 >= 8 && (report.tiles_and_bytes & 0xffff) >= 64 &&
         (report.rows & 0xffff) >= 16;
}

#ifdef __x86_64__
const char* request_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileDataState) == 0) return nullptr;
  if (errno == ENOSPC) {
    return "Linux refused the use of AMX, because a thread's signal stack is too small for the tiles; "
           "Python's faulthandler may have installed it, so enable that after the first layer is made";
  }
  return "Linux refused the use of AMX, which needs version 5.16 or later and a sandbox that allows arch_prctl";
}
#endif

}  // namespace kt
