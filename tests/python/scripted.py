"""Makes a tiny random model say what a test wants, through the sampler's own mask."""

from fulmen import Error


def allows(mask, token):
    return bool(mask[token // 8] >> token % 8 & 1)


class Script:
    """Stands in front of the C++ engine. A request's own grammar must allow each token, or the request fails."""

    def __init__(self, core, engine):
        self._core, self._engine = core, engine
        self.tokens = self.prompt = None

    def __getattr__(self, name):
        return getattr(self._core, name)

    def say(self, text):
        """Every reply from now on. None leaves the model to itself."""
        self.tokens = text and [*self._engine.encode(text), self._engine.info.eos_token_ids[0]]

    def check(self, options, params):
        self.prompt, script, grammar, drawn = list(options["input_ids"]), self.tokens, options.get("constraint"), []

        def constraint(tokens):
            drawn.extend(tokens)
            token = script[len(drawn)]
            if grammar is not None and not allows(grammar(tokens), token):
                raise Error(f"it forbids token {len(drawn)} of the script")
            return (1 << token).to_bytes(token // 8 + 1, "little")

        return self._core.check(options | {"constraint": constraint} if script else options, params)
