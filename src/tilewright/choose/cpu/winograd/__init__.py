"""Winograd's minimal filtering: rewrites a convolution as three nests of ordinary statements, and fuses them.

    spectrum[p, e, c] = B' input[patch p, c] B            for each patch of (m + r - 1)^2 pixels, e being its points
    products[p, e, k] = sum over c of spectrum[p, e, c] * (G kernel[k, c] G')[e]
    output[patch p, k] = epilogue(A' products[p, :, k] A)

For m = 4 and a 3x3 kernel this takes a quarter of the multiplications and four times the weights, so the cost model
chooses m, or the direct form. In float it changes the rounding, by about 1e-5 of the largest output. On 8-bit operands
it is exact, but the weights also widen to 16 bits. Both need `fast`, so one option keeps any model's weights small.
"""
