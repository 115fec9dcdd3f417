"""Text generation with SmolLM2-135M, against llama.cpp and ONNX Runtime."""
