/* Follows a MEMORY block that defines FLASH and RAM, WEIGHTS as an alias, and tw_stack_bytes. */
ENTRY(_start)
SECTIONS {
  .vectors : { KEEP(*(.vectors)) } > FLASH
  .text : { *(.text .text.*) } > FLASH
  .weights : { *(.rodata.*_weights) } > WEIGHTS
  .rodata : { *(.rodata .rodata.*) } > FLASH
  /* The stack is at the bottom, so that an overflow faults instead of changing data. */
  .stack (NOLOAD) : { . += tw_stack_bytes; tw_stack_top = .; } > RAM
  .data : { tw_data_start = .; *(.data .data.*) tw_data_end = .; } > RAM AT > FLASH
  tw_data_image = LOADADDR(.data);
  .bss (NOLOAD) : { tw_bss_start = .; *(.bss .bss.* COMMON) tw_bss_end = .; } > RAM AT > RAM
  /DISCARD/ : { *(.ARM.exidx* .ARM.extab* .eh_frame*) }
}
