"""The HTTP APIs: OpenAI's and SGLang's."""
