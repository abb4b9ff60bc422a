"""Sources that hold text: from requests, through the chat template and the tokenizer, to a Trace."""
