"""`tokenize_chats` with a processor, against what that processor gives at inference."""

import base64
import contextlib
import http.server
import io
import json
import threading

import datasets
import pandas
import pytest
from PIL import Image

from collatekit import DataCollatorForCausalLM, tokenize_chats
from collatekit.rows.image_files import open_image
from tests.images.support import NAMES, assistant, conversations, picture, processor_for, records, user

QUESTION, ANSWER = "What is this?", assistant("Noise.")
PLACE = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}


def prompts_and_images(rows):
    """For each scored answer, the tokens before it and the images of its row."""
    for row in rows:
        labels = row["labels"]
        for at in range(1, len(labels)):
            if labels[at] != -100 == labels[at - 1]:
                yield row["input_ids"][:at], [open_image(one).tobytes() for one in row["images"]]


def at_inference(processor, messages):
    ids = processor.apply_chat_template([messages], add_generation_prompt=True, tokenize=True, return_dict=True)
    return [int(one) for one in ids["input_ids"][0]]


def long_conversation():
    questions = [user(picture(turn), "And?") if turn in (0, 9, 20) else user(f"Step {turn}?") for turn in range(22)]
    return [message for question in questions for message in (question, ANSWER)]


@pytest.mark.parametrize("name", NAMES)
def test_the_tokens_before_each_answer_are_those_of_inference(name):
    processor = processor_for(name)
    for chat in [*conversations(), [user("One. ", "Two."), ANSWER], long_conversation()]:
        rows = tokenize_chats(records([chat]), processor)
        found = list(prompts_and_images(rows))
        assert [ids for ids, _ in found] == [at_inference(processor, chat[:at]) for at in range(1, len(chat), 2)]
        assert found[-1][1] == [part["image"].tobytes() for one in chat for part in one["content"] if "image" in part]
        scored = processor.tokenizer.decode([one for row in rows for one in row["labels"] if one != -100], True)
        assert scored.replace(" ", "") == "".join(one["content"][0]["text"] for one in chat[1::2]).replace(" ", "")


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def with_part(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}, ANSWER]}


def test_every_spelling_gives_the_same_row(tmp_path):
    processor, image, path = processor_for("gemma3"), picture(0), tmp_path / "a b.png"
    image.save(path)
    encoded, plain = base64.b64encode(png(image)).decode(), {"role": "user", "content": QUESTION}
    spellings = [
        with_part({"type": "image", "path": path}),
        with_part({"type": "image", "url": path.as_uri()}),
        with_part({"type": "image", "base64": encoded}),
        with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}", "detail": "low"}}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
        with_part({"type": "image", "index": 0, "text": None}) | {"images": [image]},
        {"messages": [PLACE, ANSWER], "images": [str(path)]},
        {"messages": [PLACE, ANSWER], "images": json.dumps([str(path)])},
        {"messages": [plain, ANSWER], "image": {"bytes": png(image), "path": None}},
        {"messages": [plain | {"images": [str(path)]}, ANSWER]},
        {"prompt": [PLACE], "completion": [ANSWER], "images": [image]},
        {"instruction": QUESTION, "output": "Noise.", "image": image},
        {
            "conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": "Noise."}],
            "image": str(path),
        },
    ]
    expected = [(at_inference(processor, [user(image, QUESTION)]), [image.tobytes()])]
    for record in spellings:
        assert list(prompts_and_images(tokenize_chats([record], processor))) == expected, record


def test_every_container_gives_the_same_rows_and_holds_no_pixels(tmp_path):
    processor, images = processor_for("llava"), [[picture(0)], [], [picture(1), picture(2)]]
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Noise."}]
    given = [{"messages": messages, "images": some} for some in images]
    expected = list(prompts_and_images(tokenize_chats(given, processor)))
    assert [found for _, found in expected] == [[one.tobytes() for one in some] for some in images]

    lines = []
    for row, some in enumerate(images):
        names = [f"{row}-{at}.png" for at in range(len(some))]
        for name, image in zip(names, some, strict=True):
            image.save(tmp_path / name)
        lines.append(json.dumps({"messages": messages, "images": names}))
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    from_file = tokenize_chats(tmp_path / "chats.jsonl", processor)
    assert from_file[0]["images"] == [{"bytes": None, "path": str(tmp_path / "0-0.png")}]
    dataset = datasets.Dataset.from_list(given)
    from_frame = tokenize_chats(pandas.DataFrame(given), processor).to_dict("records")
    for rows in (from_file, tokenize_chats(dataset, processor), from_frame):
        assert list(prompts_and_images(rows)) == expected
    assert isinstance(dataset[0]["images"][0], Image.Image)


def test_a_photo_is_turned_upright_as_at_inference(tmp_path):
    processor, path, exif = processor_for("smolvlm"), str(tmp_path / "photo.jpg"), Image.Exif()
    exif[0x0112] = 6
    picture(0, (96, 32)).save(path, exif=exif)
    record = with_part({"type": "image", "path": path})
    (row,) = tokenize_chats([record], processor)
    assert open_image(row["images"][0]).size == (32, 96)
    assert next(prompts_and_images([row]))[0] == at_inference(processor, record["messages"][:1])


def test_text_that_spells_a_placeholder_stays_text():
    processor = processor_for("llava")
    chat = [user(picture(0), "Is <image> a tag?"), assistant("Yes, <image> is one.")]
    (row,) = tokenize_chats(records([chat]), processor)
    assert row["input_ids"].count(processor.image_token_id) == 16 and processor.image_token_id not in row["labels"]
    assert "Is <image> a tag? [/INST] Yes, <image> is one." in processor.tokenizer.decode(row["input_ids"])
    with pytest.raises(ValueError, match="The answer holds '<image>'"):
        tokenize_chats(records([[user("A tag?"), chat[1]]]), processor, allow_control_tokens=True)
    with pytest.raises(ValueError, match="have 1 images, but its prompt has places for 2"):
        tokenize_chats(records([[chat[0], ANSWER]]), processor, allow_control_tokens=True)


def test_a_pair_has_its_images_once():
    processor, prompt = processor_for("llava"), [user(picture(0), QUESTION)]
    (row,) = tokenize_chats([{"prompt": prompt, "chosen": "Noise.", "rejected": "A cat."}], processor)
    assert row["prompt_ids"] == at_inference(processor, prompt) and len(row["images"]) == 1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_part({"type": "video", "path": "a.mp4"}), r"messages\[0\]: .* which is video, but"),
        (with_part({"type": "input_audio", "input_audio": {}}), "which is sound, but"),
        ({"messages": [PLACE, ANSWER], "videos": ["a.mp4"]}, "The key 'videos' holds video"),
        ({"messages": [PLACE, ANSWER]}, "places for 1 images, but the column 'images' has 0"),
        ({"messages": [PLACE, ANSWER], "images": [picture(0)] * 2}, "places for 1 images, but .* has 2"),
        ({"messages": [user(picture(0)), ANSWER], "images": [picture(1)]}, "places for 0 images"),
        (with_part({"type": "image", "path": "nowhere.png"}), r"messages\[0\]: The image 'nowhere.png' is no file in"),
        (with_part({"type": "image", "path": __file__}), "test_chats.py' cannot be read as an image"),
        (with_part({"type": "image", "image": 1.5}), "The value 1.5 is not an image"),
        ({"messages": [user("Draw."), user(picture(0), "Here.") | {"role": "assistant"}]}, "cannot write an image"),
        ({"messages": [user("Look.", picture(0)) | {"role": "system"}, user("So?"), ANSWER]}, "template drops"),
        ({"messages": [user("So?"), ANSWER], "picture": picture(0)}, "picture.* would not reach the prompt"),
        ({"messages": [user("So?"), ANSWER], "file_name": "a/b.JPG"}, "file_name.* would not reach the prompt"),
        ({"prompt": "A", "completion": "B", "image": picture(0)}, "Plain text .* no place for images"),
    ],
)
def test_bad_records_are_refused(record, message):
    with pytest.raises(ValueError, match=f"Record 0.*{message}"):
        tokenize_chats([record], processor_for("gemma3"))


def test_a_file_is_read_again_when_its_images_have_changed(tmp_path):
    processor, path = processor_for("smolvlm"), tmp_path / "chats.jsonl"
    path.write_text(json.dumps(with_part({"type": "image", "path": ".\\a.png"})))  # as Windows writes it
    for size in (96, 32), (32, 32):
        picture(0, size).save(tmp_path / "a.png")
        expected = at_inference(processor, [user(picture(0, size), QUESTION)])
        assert next(prompts_and_images(tokenize_chats(path, processor)))[0] == expected


def test_a_relative_path_that_names_two_files_is_refused(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for folder in (tmp_path, tmp_path / "data"):
        picture(0).save(folder / "a.png")
    (tmp_path / "data/chats.jsonl").write_text(json.dumps(with_part({"type": "image", "path": "a.png"})))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"'a\.png' could be any of"):
        tokenize_chats("data/chats.jsonl", processor_for("llava"))


@contextlib.contextmanager
def server_of_images(requests):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png(picture(0)))

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/a.png"
        finally:
            server.shutdown()


def test_no_url_is_fetched():
    processor, requests = processor_for("llava"), []
    with server_of_images(requests) as url:
        listed = [{"messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "No."}]}]
        dataset = datasets.Dataset.from_list([listed[0] | {"images": [url]}])
        dataset = dataset.cast_column("images", datasets.Sequence(datasets.Image()))
        for data in ([with_part({"type": "image_url", "image_url": {"url": url}})], dataset):
            with pytest.raises(ValueError, match="is a URL, and tokenize_chats fetches none"):
                tokenize_chats(data, processor)
        with pytest.raises(ValueError, match=r"Column 'images', row 0: .* cannot be read"):
            DataCollatorForCausalLM(processor)([{"input_ids": [5], "images": [url]}])
        assert requests == []
        at_inference(processor, with_part({"type": "image", "url": url})["messages"][:1])
        assert requests  # The server does count them.
