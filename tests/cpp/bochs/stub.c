// Just enough of Linux to run a static test binary on Bochs's bare CPU: memory, output and cooperative threads.
// Everything runs in ring 0. With one exception below, a fault stops the machine, with the registers in its log.
#include <elf.h>
#include <errno.h>
#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>

enum { kProgram = 0x4000000, kArguments = 0x3f00000, kHeap = 0x8000000, kPage = 4096, kPages = 0x70000, kThreads = 64 };
enum { kRax, kRbx, kRcx, kRdx, kRsi, kRdi, kRbp, kR8, kR9, kR10, kR11, kR12, kR13, kR14, kR15, kRsp, kRegisters };
enum { kFsBase = 0xc0000100, kStar = 0xc0000081, kLstar = 0xc0000082 };

struct Thread {
  _Alignas(64) char vectors[12288];
  struct Registers {
    long of[kRegisters];
  } registers;
  long tls;
  int* cleared_at_exit;
  int* waits_on;
  int alive;
};

static struct Thread threads[kThreads];
static struct Thread* current = threads;
static char page_in_use[kPages];
static long nanoseconds;
static unsigned tile_config_offset;
static long program_break = 0x1000000;
long program_stack;

void on_syscall(void);
void on_invalid_opcode(void);
#define CALL_WITH_REGISTERS(function)                                                     \
  ".irp r,r15,r14,r13,r12,r11,r10,r9,r8,rbp,rdi,rsi,rdx,rcx,rbx,rax\n push %\\r\n.endr\n" \
  "mov %rsp, %rdi; call " #function                                                       \
  "\n"                                                                                    \
  ".irp r,rax,rbx,rcx,rdx,rsi,rdi,rbp,r8,r9,r10,r11,r12,r13,r14,r15\n pop %\\r\n.endr\n"
__asm__("on_syscall: mov %rsp, program_stack; mov $0x90000, %esp; push program_stack\n"  //
        CALL_WITH_REGISTERS(serve) "pop %rsp; jmp *%rcx\n"
        "on_invalid_opcode:\n" CALL_WITH_REGISTERS(serve_invalid_opcode) "iretq");

static void write_msr(unsigned msr, long value) {
  __asm__ volatile("wrmsr" : : "c"(msr), "a"(value), "d"(value >> 32));
}
static void put(int port, const char* text, long size) {
  __asm__ volatile("rep outsb" : "+S"(text), "+c"(size) : "d"(port) : "memory");
}
static void save_vectors(struct Thread* to) { __asm__ volatile("xsave %0" : "+m"(to->vectors) : "a"(-1), "d"(-1)); }
static void shut_down(void) { put(0x8900, "Shutdown", 8); }

static void run_next_thread(struct Registers* registers) {
  current->registers = *registers;
  save_vectors(current);
  for (int tried = 0;; ++tried) {
    if (tried == kThreads) shut_down();
    current = current + 1 == threads + kThreads ? threads : current + 1;
    if (current->alive && current->waits_on == 0) break;
  }
  __asm__ volatile("xrstor %0" : : "m"(current->vectors), "a"(-1), "d"(-1));
  write_msr(kFsBase, current->tls);
  *registers = current->registers;
}

static void wake(const int* word) {
  for (int i = 0; i < kThreads; ++i) threads[i].waits_on = threads[i].waits_on == word ? 0 : threads[i].waits_on;
}

static long map(long bytes) {
  const long pages = (bytes + kPage - 1) / kPage;
  for (long page = 0, free = 0; page < kPages; ++page) {
    free = page_in_use[page] ? 0 : free + 1;
    if (free < pages) continue;
    for (; free > 0; --free) page_in_use[page--] = 1;
    long address = kHeap + (page + 1) * kPage, words = pages * kPage / 8;
    __asm__ volatile("rep stosq" : "+D"(address), "+c"(words) : "a"(0L) : "memory");
    return kHeap + (page + 1) * kPage;
  }
  return -ENOMEM;
}

static long start_thread(const struct Registers* parent) {
  struct Thread* child = threads;
  while (child->alive) ++child;
  child->registers = *parent;
  child->registers.of[kRax] = 0;
  child->registers.of[kRsp] = parent->of[kRsi];
  child->cleared_at_exit = (int*)parent->of[kR10];
  child->tls = parent->of[kR8];
  child->alive = 1;
  save_vectors(child);
  return *(int*)parent->of[kRdx] = 1 + child - threads;
}

void serve(struct Registers* registers) {
  long* const r = registers->of;
  const long number = r[kRax], first = r[kRdi], second = r[kRsi], third = r[kRdx];
  r[kRax] = 0;
  switch (number) {
    case SYS_write:
      put(0xe9, (const char*)second, r[kRax] = third);
      return;
    case SYS_writev:
      for (const long* part = (long*)second; part < (long*)second + 2 * third; part += 2) {
        put(0xe9, (const char*)part[0], part[1]);
        r[kRax] += part[1];
      }
      return;
    case SYS_brk:
      if (first > program_break && first < kArguments) program_break = first;
      r[kRax] = program_break;
      return;
    case SYS_mmap:
      r[kRax] = map(second);
      return;
    case SYS_munmap:
      for (long offset = 0; offset < second; offset += kPage) page_in_use[(first + offset - kHeap) / kPage] = 0;
      return;
    case SYS_arch_prctl:  // grants AMX too
      if (first == 0x1002) write_msr(kFsBase, current->tls = second);
      return;
    case SYS_clone:
      r[kRax] = start_thread(registers);
      return;
    case SYS_futex:
      if ((second & FUTEX_CMD_MASK) == FUTEX_WAKE) wake((int*)first);
      if ((second & FUTEX_CMD_MASK) != FUTEX_WAKE && *(int*)first == (int)third) current->waits_on = (int*)first;
      return run_next_thread(registers);
    case SYS_exit:
      current->alive = *current->cleared_at_exit = 0;
      wake(current->cleared_at_exit);
      return run_next_thread(registers);
    case SYS_sched_yield:
      return run_next_thread(registers);
    case SYS_clock_gettime:  // time flies, which ends spinning
      nanoseconds += 1000000;
      ((long*)second)[0] = nanoseconds / 1000000000;
      ((long*)second)[1] = nanoseconds % 1000000000;
      return;
    case SYS_sched_getaffinity:
      *(long*)third = 1;
      r[kRax] = 8;
      return;
    case SYS_getcwd:
      *(short*)first = '/';
      r[kRax] = 2;
      return;
    case SYS_set_tid_address:
    case SYS_gettid:
      r[kRax] = 1 + current - threads;
      return;
    case SYS_mprotect:
    case SYS_sched_setaffinity:
      return;
    case SYS_exit_group:
    case SYS_tgkill:
      return shut_down();
    default:
      r[kRax] = -ENOSYS;
  }
}

// Bochs 3.0 does not decode sttilecfg, so this takes the configuration from XSAVE's area, where Bochs puts each
// tile's rows in the place of its bytes and the reverse. The instruction must have a base register and no index.
void serve_invalid_opcode(long* frame) {
  enum { kTileConfigState = 17, kHeader = 512 };
  static _Alignas(64) long area[1536];
  static const char kSlots[] = {kRax, kRcx, kRdx, kRbx, kRsp + 3, kRbp, kRsi, kRdi,
                                kR8,  kR9,  kR10, kR11, kR12,     kR13, kR14, kR15};
  // Where a system call's frame has the stack pointer, this one has the instruction's address, then CS, flags and RSP.
  const signed char* code = (const signed char*)frame[kRsp];
  if ((*(const unsigned*)code & 0xffff1fff) != 0x497902c4) __asm__ volatile("int3");
  const int base = (code[4] & 7) | (~code[1] >> 2 & 8), mod = code[4] >> 6 & 3;
  const signed char* displacement = code + (base % 8 == 4 ? 6 : 5);
  long* to = (long*)(frame[(int)kSlots[base]] + (mod == 2 ? *(const int*)displacement : mod * *displacement));
  frame[kRsp] = (long)displacement + mod * mod;
  __asm__ volatile("xsave %0" : "+m"(area) : "a"(1 << kTileConfigState), "d"(0));
  for (int i = 0; i < 8; ++i) to[i] = area[kHeader / 8] >> kTileConfigState & 1 ? area[tile_config_offset / 8 + i] : 0;
  for (int tile = 0; tile < 8; ++tile) {
    char* const config = (char*)to;
    const char rows = config[16 + 2 * tile];
    config[16 + 2 * tile] = config[48 + tile];
    config[48 + tile] = rows;
  }
}

// The handler has a stack of its own, since the program's has a red zone.
static void handle_invalid_opcodes(void) {
  static const uint32_t task_state[26] = {[9] = 0x90000};
  static uint64_t segments[5] = {0, 0x00209a0000000000, 0x0000920000000000}, gates[14];
  segments[3] = 0x0000890000000067 | (uint64_t)task_state << 16;
  gates[12] = 0x00008e0100080000 | (uint64_t)on_invalid_opcode >> 16 << 48 | ((uint64_t)on_invalid_opcode & 0xffff);
  const struct __attribute__((packed)) {
    uint16_t limit;
    void* base;
  } global = {sizeof(segments) - 1, segments}, interrupts = {sizeof(gates) - 1, gates};
  __asm__ volatile("lgdt %0; lidt %1; ltr %w2" : : "m"(global), "m"(interrupts), "r"(24) : "memory");
}

// The arguments are lines of text: the environment's settings.
__attribute__((section(".text.startup"))) void start(void) {
  unsigned states = 0xd, subleaf = 0;
  __asm__ volatile("cpuid" : "+a"(states), "+c"(subleaf) : : "rbx", "rdx");
  __asm__ volatile("xsetbv" : : "c"(0), "a"(states & 0x600e7), "d"(0));
  states = 0xd, subleaf = 17;
  __asm__ volatile("cpuid" : "+a"(states), "+c"(subleaf), "=b"(tile_config_offset) : : "rdx");
  handle_invalid_opcodes();
  write_msr(kStar, 8L << 32);
  write_msr(kLstar, (long)on_syscall);
  current->alive = 1;

  const Elf64_Ehdr* program = (const Elf64_Ehdr*)kProgram;
  const Elf64_Phdr* segments = (const Elf64_Phdr*)(kProgram + program->e_phoff);
  for (const Elf64_Phdr* segment = segments; segment < segments + program->e_phnum; ++segment) {
    long to = segment->p_vaddr, from = kProgram + segment->p_offset;
    long size = segment->p_type == PT_LOAD ? segment->p_filesz : 0;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
  }

  long* const stack = (long*)(map(1 << 20) + (1 << 20) - kPage);
  long* top = stack;
  *top++ = 1;
  *top++ = (long)"kt_tests";
  *top++ = 0;
  for (char* line = (char*)kArguments; *line != 0; *line++ = 0) {
    *top++ = (long)line;
    while (*line != '\n') ++line;
  }
  const long rest[] = {0, AT_PHDR, (long)segments, AT_PHNUM, program->e_phnum, AT_PAGESZ, kPage, AT_RANDOM, kProgram,
                       0, 0};
  for (unsigned i = 0; i < sizeof(rest) / sizeof(long); ++i) *top++ = rest[i];
  __asm__ volatile("mov %0, %%rsp; jmp *%1" : : "r"(stack), "r"(program->e_entry), "d"(0L) : "memory");
}
