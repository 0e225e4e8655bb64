"""Loading a model: our modules, and the rules that recognise those of transformers."""
