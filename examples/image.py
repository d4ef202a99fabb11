"""A question about a picture, for a model that sees.

python examples/image.py FILE [ADDRESS]
"""

import sys

import daybreak

path, *address = sys.argv[1:]

with daybreak.Client(*address) as client:
    picture = daybreak.Image(path, detail="low")
    print(client.chat("What colour is this?", images=[picture], max_tokens=32, temperature=0).text)
