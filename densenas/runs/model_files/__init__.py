"""A network as one safetensors file: saving, loading, and how to build it again."""
