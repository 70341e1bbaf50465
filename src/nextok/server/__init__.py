"""`nextok serve`: a model behind OpenAI's API, with metrics and a playground."""
