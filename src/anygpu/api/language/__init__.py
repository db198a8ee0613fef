"""`LanguageModel`, and what turns text into tokens and back: tokenizers, chat templates and a model's defaults."""
