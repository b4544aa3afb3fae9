"""Makes one call with a model provider's own SDK, leaving retries to it, and prints the answer."""

import os
import sys

options = {"api_key": os.environ["API_KEY"], "base_url": "https://api.test", "max_retries": 8}
messages = [{"role": "user", "content": "Hello"}]

if sys.argv[1] == "openai":
    from openai import OpenAI

    print(OpenAI(**options).chat.completions.create(model="test", messages=messages).choices[0].message.content)
else:
    from anthropic import Anthropic

    print(Anthropic(**options).messages.create(model="test", max_tokens=8, messages=messages).content[0].text)
