# Have an LLM write questions and answers on a folder of documents.
job: questions
