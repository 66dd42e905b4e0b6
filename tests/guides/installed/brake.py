"""An operator's logit processor, as pip would have installed it."""

import time


def make(params):
    seconds, token = float(params.get("seconds", 0)), params.get("token")

    def process(prompt_ids, output_ids, logits):
        time.sleep(seconds)
        if token is not None:
            logits[token + len(output_ids)] = 1000

    return process
