"""The lowering passes that only CUDA has."""
