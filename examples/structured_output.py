"""Get a typed answer through OpenAI's client. Start `samedraw serve` first. Argument: its HTTP URL."""

import os
import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: int = Field(ge=1, le=5)


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
# The model is not shown the schema, so the prompt describes it too.
prompt = 'Give the sentiment and the stars, from 1 to 5, of this review as JSON: "Wonderful bread, and kind people."'

with OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SAMEDRAW_API_KEY", "unused")) as client:
    reply = client.chat.completions.parse(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": prompt}],
        response_format=Review,
        temperature=0,
    )
print(repr(reply.choices[0].message.parsed))
