"""The usual names of columns. Datasets also hold notes that are not meant for the model, so a name has to tell."""

import re

ASKED = ("prompt", "instruction", "input", "source", "src", "article", "document", "dialogue")
ANSWERED = ("completion", "response", "output", "target", "tgt", "summary", "highlights")
SIDES = [("chosen", "rejected"), ("positive", "negative"), ("pos", "neg"), ("preferred", "dispreferred")]
ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
MEANT = re.compile(  # It has to reach the model.
    r"system(_prompt|_message)?|tools|functions|context|input|instruction|question|premise|hypothesis|passage|schema"
    r"|(sentence|text|question)_?[12ab]|messages|conversations?|prompt"
)
MAIN_TEXT = re.compile(r"(\w+_)?(text|body|content|review|sentence|comment|message|article|abstract|description)")
AMOUNTS = ("score", "rating", "stars", "price", "similarity")
LABEL = re.compile(rf"(gold_)?(label|class|category|target|sentiment|intent|topic|{'|'.join(AMOUNTS)})(s|_text|_name)?")
GRADE = re.compile("score|rating|reward|rank|select|correct|label")  # one for each of several texts
POINTER = re.compile("label|winner|answer|choice|prefer|better|correct|gold")  # one that names the best of them
