"""The cases that do not pass, each with the plain PyTorch script that confirms it."""

from typing import NamedTuple


class Settled(NamedTuple):
    result: str
    """The verdict and the first cause."""
    script: str


_TRAINER = "trainer_accumulation.py"
_MEANS = {
    "encoder": "bert roberta distilbert albert electra",
    "encoder-decoder": "t5 bart pegasus marian",
    "speech": "whisper speech_to_text",
}
SETTLED = {
    **{
        f"Trainer: {name} ({kind})": Settled("mismatch weighting", _TRAINER)
        for kind, names in _MEANS.items()
        for name in names.split()
    },
    **dict.fromkeys(
        [
            "Trainer: resnet (vision)",
            "Trainer, balance loss: mixtral (experts)",
            "Trainer, balance loss: qwen3_moe (experts)",
        ],
        Settled("mismatch sample_coupling", _TRAINER),
    ),
    **dict.fromkeys(
        ["TRL: DPO, with the sft loss", "TRL: CPO", "TRL: ORPO"],
        Settled("mismatch weighting", "trl_token_means.py"),
    ),
    **dict.fromkeys(
        ["Opacus: Conv2d, reflect padding", "Opacus: Embedding, padding_idx"],
        Settled("mismatch backward", "opacus_padding.py"),
    ),
}
