# A boot sector. It maps the first 2 GiB to themselves, enters long mode and jumps to the stub, which Bochs has preloaded.
.code16
  cli
  xor %ax, %ax
  mov %ax, %ds
  mov %ax, %es
  mov $0x1000, %di
  mov $0x2000, %cx
  rep stosw
  movl $0x2003, 0x1000
  movl $0x3003, 0x2000
  movl $0x4003, 0x2008
  mov $0x3000, %di
  mov $0x83, %eax
1:mov %eax, (%di)
  add $8, %di
  add $0x200000, %eax
  jns 1b
  mov $2, %al  # A20
  out %al, $0x92
  mov $0x1000, %eax
  mov %eax, %cr3
  mov $0x40620, %eax  # PAE, SSE and XSAVE
  mov %eax, %cr4
  mov $0xc0000080, %ecx  # long mode and SYSCALL
  mov $0x101, %eax
  xor %edx, %edx
  wrmsr
  lgdt table
  mov $0x80000023, %eax
  mov %eax, %cr0
  ljmp $8, $2f
.code64
2:lidt no_handlers
  mov $0x90000, %esp
  mov $0x100000, %eax
  jmp *%rax
segments: .quad 0, 0x00209a0000000000, 0x0000920000000000
table: .word 23
  .long segments
no_handlers: .zero 10
.org 510
  .word 0xaa55
