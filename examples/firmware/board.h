// What the application needs of a board.
#pragma once

#include <stdint.h>

// Prints through the debugger or the simulator. Without either, write to a serial port instead.
void print(const char* text);
void print(int32_t number);

// The cycles of the processor's clock since the reset. The count wraps, so take the difference of two.
uint32_t cycles();

// Gives 0 for success.
int application();
