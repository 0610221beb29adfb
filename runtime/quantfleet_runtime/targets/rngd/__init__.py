"""RNGD: language models in FP8, served by furiosa-llm."""
