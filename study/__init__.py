"""The study of learning in NVFP4 against BF16. See docs/study.md."""
