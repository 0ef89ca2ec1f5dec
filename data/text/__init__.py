"""Words, sentences, languages and style features of a text."""
