"""`plan FILE.gguf`: a type of llama.cpp's for each tensor, so that the file has a given size."""
