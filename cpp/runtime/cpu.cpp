#include "runtime/cpu.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace kt {
namespace {

constexpr int kTileConfigState = 17;
constexpr int kTileDataState = 18;

// XGETBV exists wherever AVX is usable.
AmxReport read_amx_report() {
  AmxReport report;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  report.saved_state = std::uint64_t{edx} << 32 | eax;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &report.features);
  __get_cpuid_count(0x1d, 0, &report.last_palette, &ebx, &ecx, &edx);
  __get_cpuid_count(0x1d, 1, &eax, &report.tiles_and_bytes, &report.rows, &edx);
  return report;
}

}  // namespace

bool cpu_has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool cpu_has_avx512() {
  return cpu_has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool cpu_has_avx512_bf16() { return cpu_has_avx512() && __builtin_cpu_supports("avx512bf16"); }

bool cpu_has_amx() {
  static const bool has = cpu_has_avx512_bf16() && offers_amx(read_amx_report());
  return has;
}

// Clang 14 has no name for this feature.
bool cpu_has_avx_vnni() {
  static const bool has = [] {
    unsigned eax = 0;
    unsigned unused = 0;
    return cpu_has_avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax >> 4 & 1) != 0;
  }();
  return has;
}

bool cpu_has_avx512_vnni() { return cpu_has_avx512() && __builtin_cpu_supports("avx512vnni"); }

bool cpu_has_amx_int8() {
  static const bool has = cpu_has_amx() && (read_amx_report().features >> 25 & 1) != 0;
  return has;
}

bool cpu_is_intel() { return __builtin_cpu_is("intel"); }

// Zen 3 has the same family, and no AVX-512.
bool cpu_is_zen4() {
  constexpr unsigned kExtendedFamily = 0x19 - 0xf;
  static const bool is = [] {
    unsigned eax = 0;
    unsigned unused = 0;
    __get_cpuid(1, &eax, &unused, &unused, &unused);
    return __builtin_cpu_is("amd") && (eax >> 20 & 0xff) == kExtendedFamily && cpu_has_avx512_bf16();
  }();
  return is;
}

bool offers_amx(const AmxReport& report) {
  constexpr std::uint32_t kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr std::uint64_t kStates = 1U << kTileConfigState | 1U << kTileDataState;
  return (report.features & kBf16AndTiles) == kBf16AndTiles && (report.saved_state & kStates) == kStates &&
         report.last_palette >= 1 && report.tiles_and_bytes >> 16 >= 8 && (report.tiles_and_bytes & 0xffff) >= 64 &&
         (report.rows & 0xffff) >= 16;
}

const char* request_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileDataState) == 0) return nullptr;
  if (errno == ENOSPC) {
    return "Linux refused the use of AMX, because a thread's signal stack is too small for the tiles; "
           "Python's faulthandler may have installed it, so enable that after the first layer is made";
  }
  return "Linux refused the use of AMX, which needs version 5.16 or later and a sandbox that allows arch_prctl";
}

}  // namespace kt

#else

bool kt::cpu_is_intel() { return false; }

#endif
