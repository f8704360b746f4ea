"""OpenAI's API around a model of independent words. It can be broken in the ways that real servers are."""

import asyncio
import json
import math
import random

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

WORDS = [" a", " b", " c", " d", " e"]
FLAT, PEAKED = [0.3, 0.25, 0.2, 0.15, 0.1], [0.98, 0.01, 0.005, 0.003, 0.002]


class ToyServer:
    def __init__(self):
        routes = [Route(f"/v1/{path}completions", self._complete, methods=["POST"]) for path in ("", "chat/")]
        self.app = Starlette(routes=[Route("/v1/models", lambda _: JSONResponse({"data": [{"id": "toy"}]})), *routes])
        self.reset()

    def reset(self, *faults, chances=FLAT, refuses=(), chat_only=False):
        self.faults, self.chances, self.refuses, self.chat_only = faults, chances, refuses, chat_only
        self.intercept = lambda request, body: None
        self._unseeded, self._requests, self._open = random.Random(0), 0, 0

    async def _complete(self, request):
        body, chat = await request.json(), "chat" in request.url.path
        if (response := self.intercept(request, body)) or (self.chat_only and not chat):
            return response or Response(status_code=404)
        if unknown := body.keys() & set(self.refuses):
            return JSONResponse({"error": {"message": f"unknown fields {unknown}"}}, 400)
        self._open += 1
        if "load" in " ".join(self.faults) and self._tokens(body) > 24:
            await asyncio.sleep(0.02)  # so that requests that are sent together meet
        count = 1 if "ignores n" in self.faults else body.get("n", 1)
        choices = [self._choice(body, index, chat) for index in range(count)]
        self._open -= 1
        self._requests += 1
        if not body.get("stream"):
            return JSONResponse({"choices": choices})
        if "streams one index" in self.faults:
            choices = [choice | {"index": 0} for choice in choices]
        return Response("".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices))

    def _choice(self, body, index, chat):
        weights = self.chances if body["temperature"] else [1, 0, 0, 0, 0]
        ids = self._generator(body, index).choices(range(len(WORDS)), weights, k=self._tokens(body))
        if "only the first token varies" in self.faults:
            ids[1:] = random.Random(ids[0]).choices(range(len(WORDS)), weights, k=len(ids) - 1)
        if "load changes text" in self.faults and self._open > 1:
            ids[-1] = (ids[-1] + 1) % len(WORDS)
        drift = 1e-6 * ("load changes logprobs" in self.faults and self._open > 1)
        top = {word: math.log(chance) - drift for word, chance in zip(WORDS, self.chances, strict=True)}
        text, own = "".join(WORDS[id] for id in ids), [top[WORDS[id]] for id in ids]
        choice = {"index": index, "finish_reason": "length"}
        if chat:
            listed = [{"token": word, "logprob": value} for word, value in top.items()]
            logprobs = {"content": [{"logprob": value, "top_logprobs": listed} for value in own]}
            choice["delta" if body.get("stream") else "message"] = {"content": text}
        else:
            logprobs, choice["text"] = {"token_logprobs": own, "top_logprobs": [top] * len(own)}, text
        return choice | {"logprobs": logprobs if body.get("logprobs") else None}

    def _generator(self, body, index):
        seed = body.get("seed")
        if "ignores seeds" in self.faults or (seed == 0 and "takes seed 0 for none" in self.faults):
            seed = None
        if "one seed for all" in self.faults or (seed is None and "a default seed" in self.faults):
            seed = 0
        if seed is None and "twin replicas" in self.faults:
            seed = f"step {self._requests // 2}"
        if seed is None and "collapses unless scoring" in self.faults and not body.get("logprobs"):
            seed = 0
        if seed is None:
            return self._unseeded
        return random.Random(f"{seed} {0 if 'choices share a seed' in self.faults else index}")

    @staticmethod
    def _tokens(body):
        return body.get("max_tokens") or body["max_completion_tokens"]
