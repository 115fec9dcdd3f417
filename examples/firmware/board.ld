/* A small part of the memories of an MPS2 AN386 board. Put your chip's addresses and sizes here. */
MEMORY {
  FLASH : ORIGIN = 0x00000000, LENGTH = 256K
  RAM : ORIGIN = 0x20000000, LENGTH = 32K
}
ENTRY(on_reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text .text.*) *(.rodata .rodata.*) } > FLASH
  /* The weights could as well be in an external flash. */
  .weights : { *(.weights) } > FLASH
  /* The stack is at the bottom, so that an overflow faults instead of changing data. */
  .stack (NOLOAD) : { . += 4K; stack_top = .; } > RAM
  .data : { data_start = .; *(.data .data.*) data_end = .; } > RAM AT > FLASH
  data_image = LOADADDR(.data);
  .bss (NOLOAD) : { bss_start = .; *(.bss .bss.* COMMON) bss_end = .; } > RAM AT > RAM
  /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
