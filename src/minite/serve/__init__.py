"""`minite serve`: the engine behind the HTTP protocols of OpenAI, vLLM and SGLang."""
