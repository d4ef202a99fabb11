"""Asks a vision-language model a question about an image file.

python examples/image.py FILE [ADDRESS]
"""

import sys

import daybreak

path, *address = sys.argv[1:]

with daybreak.Client(*address) as client:
    image = daybreak.Image(path, detail="low")
    print(client.chat("What colour is this?", images=[image], max_tokens=32, temperature=0).text)
