# Have an LLM translate a data set, and check the translations.
job: translate
