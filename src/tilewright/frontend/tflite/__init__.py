"""Reads TensorFlow Lite models into graphs that compute what TFLite Micro does, bit for bit where it uses integers."""
