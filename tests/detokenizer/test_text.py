import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from radixmesh.errors import StartupError
from radixmesh.services.detokenizer.pieces import load_pieces, pieces_of
from radixmesh.services.detokenizer.text import Stops, TextStream
from radixmesh.settings import Settings
from radixmesh.vocabulary import generated_tokenizer

BYTES = [bytes([byte]) for byte in range(256)]
SCRIPTS = "Grüße, 世界! مرحبا 👩‍👩‍👧 é\r\n\tनमस्ते"


def sentencepiece(decoder):
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁hello", "world"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


LLAMA_2 = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)


def text_of(pieces, ids):
    stream = TextStream(pieces)
    return stream.feed(ids) + stream.finish()


def test_any_tokens_in_any_groups_give_the_tokenizers_text(smollm2):
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    pieces = load_pieces(Settings(model_path=str(smollm2)))
    rng = random.Random(0)
    for _ in range(1500):
        # The first 300 tokens are special ones and single bytes, which make broken characters.
        ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(rng.randint(0, 24))]
        at = rng.randint(0, len(ids))
        ids[at:at] = tokenizer.encode(SCRIPTS[rng.randrange(30) :]).ids
        for table, skip in (pieces.visible, True), (pieces.all, False):
            grouped, single = TextStream(table), TextStream(table)
            text, start = "", 0
            while start < len(ids):
                group = ids[start : start + rng.randint(1, 6)]
                released = grouped.feed(group)
                assert released == "".join(single.feed([token]) for token in group)
                text, start = text + released, start + len(group)
            assert text + grouped.finish() == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("decoder", [LLAMA_2, decoders.Metaspace()])
def test_the_first_space_is_kept(decoder):
    tokenizer = sentencepiece(decoder)
    prompt, output = [260], [259, 260, 1, 258, 259]
    text = text_of(pieces_of(tokenizer).visible, output)
    assert text == " helloworld  hello"
    assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + output)


def test_byte_fallback_tokens_join_into_characters():
    tokenizer = sentencepiece(LLAMA_2)
    assert text_of(pieces_of(tokenizer).visible, tokenizer.encode(SCRIPTS).ids) == SCRIPTS


def test_word_pieces_join():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "un": 1, "##do": 2}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.decoder = decoders.WordPiece()
    assert text_of(pieces_of(tokenizer).all, [1, 2, 1]) == " undo un"


def test_added_tokens_are_plain_text_and_padding_is_empty(tmp_path):
    saved = generated_tokenizer(300).to_str()
    (tmp_path / "tokenizer.json").write_text(saved, encoding="utf-8-sig")
    added = {"300": {"content": "<é 世>"}, "301": {"content": "<end>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    pieces = load_pieces(Settings(model_path=str(tmp_path))).covering(320)
    assert text_of(pieces.visible, [300, 301, 319]) == "<é 世>"
    assert text_of(pieces.all, [300, 301, 319]) == "<é 世><end>"


def test_a_broken_tokenizer_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        load_pieces(Settings(model_path=str(tmp_path)))


def expected_with_stops(words, stops, include_stop):
    """By definition: after each token, search all text so far."""
    for count in range(1, len(words) + 1):
        text = "".join(words[:count])
        if found := [(text.find(stop), len(stop), stop) for stop in stops if stop in text]:
            start, length, stop = min(found)
            return text[: start + length * include_stop], count, stop
    return "".join(words), len(words), None


def test_stop_strings_match_their_definition_and_hold_back_no_more_than_they_must():
    rng = random.Random(1)

    def word(longest):
        return "".join(rng.choices("ab世", k=rng.randint(1, longest)))

    for _ in range(4000):
        words = [word(3) for _ in range(rng.randint(1, 10))]
        stops = [word(7) for _ in range(rng.randint(1, 3))]
        include_stop = rng.random() < 0.3
        stream = TextStream([word.encode() for word in words], Stops(stops, [], include_stop))
        text = ""
        for count in range(1, len(words) + 1):
            text += stream.feed([count - 1])
            if stream.matched:
                break
            seen = "".join(words[:count])
            open_ends = (
                at for at in range(len(seen) + 1) for stop in stops if stop.startswith(seen[at:])
            )
            assert text == seen[: next(open_ends)]
        result = text + stream.finish(), count, stream.matched
        assert result == expected_with_stops(words, stops, include_stop)


def test_a_stop_string_may_arrive_byte_by_byte():
    stream = TextStream(BYTES, Stops(["界!"]))
    assert "".join(stream.feed([byte]) for byte in "世界?世界!".encode()) == "世界?世"
    assert stream.matched == "界!"
