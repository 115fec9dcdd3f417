"""`tilewright.compile`, the compiled model that it returns, and checks of that model."""
