"""Tree speculative decoding for transformers models."""
