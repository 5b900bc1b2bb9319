"""Hugging Face's architectures in small configurations, with padded samples for each."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, WIDTH, IMAGE_TOKEN, CLASSES = 48, 16, 47, 3
_SIZES = {
    VOCABULARY: "vocab_size",
    WIDTH: "hidden_size d_model embedding_size word_embed_proj_dim pooler_hidden_size",
    24: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size",
    8: "head_dim d_kv image_size",
    4: "num_experts num_local_experts n_routed_experts patch_size rotary_dim",
    2: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok eos_token_id",
    1: "bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    64: "max_position_embeddings",
}
_LAYERS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")
_HEADS = {
    "causal": "CausalLM",
    "experts": "CausalLM",
    "encoder": "MaskedLM",
    "classifier": "SequenceClassification",
    "encoder-decoder": "Seq2SeqLM",
    "vision": "ImageClassification",
    "vision-language": "ImageTextToText",
    "speech": "SpeechSeq2Seq",
    "ctc": "CTC",
}


def small(name, layers=1, **own):
    """A configuration without dropout, in which every size that it has is small."""
    default = transformers.AutoConfig.for_model(name)
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split()}
    sizes |= dict.fromkeys(_LAYERS, layers)
    known = default.to_dict()
    values = {default.attribute_map.get(key, key): size for key, size in sizes.items()}
    values |= {k: 0.0 for k, v in known.items() if "drop" in k and isinstance(v, float)}
    return transformers.AutoConfig.for_model(
        name, **{key: value for key, value in values.items() if key in known} | own
    )


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.name} ({self.kind})"

    def build(self, layers=1, **options):
        own = {k: v(layers) if callable(v) else v for k, v in self.options.items()}
        if self.kind in ("vision", "classifier"):
            own["num_labels"] = CLASSES
        config = small(self.name, layers, **own | options)
        return getattr(transformers, f"AutoModelFor{_HEADS[self.kind]}").from_config(config).train()

    def sample(self, length):
        ids, label = torch.randint(3, IMAGE_TOKEN, (length,)), torch.randint(CLASSES, ())
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        match self.kind:
            case "classifier":
                return text | {"labels": label}
            case "encoder-decoder":
                return text | {"labels": torch.randint(3, IMAGE_TOKEN, (12 - length,))}
            case "vision":
                return {"pixel_values": torch.randn(3, 8, 8), "labels": label}
            case "vision-language":
                ids = torch.cat([torch.full((4,), IMAGE_TOKEN), ids])
                text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                labels = ids.masked_fill(ids == IMAGE_TOKEN, -100)
                return text | {"pixel_values": torch.randn(3, 8, 8), "labels": labels}
            case "speech":
                shape = (8, 16) if self.name == "whisper" else (16, 8)
                return {"input_features": torch.randn(shape), "labels": ids}
            case "ctc":
                return {"input_values": torch.randn(128), "labels": ids}
        return text | {"labels": ids}

    def summed_loss(self, model, batch):
        """In float32 or wider, and a plain sum, so that it adds up over any cut of the batch."""
        outputs, labels = model(**batch), batch["labels"]
        if self.kind == "ctc":
            return outputs.loss.float()
        logits = outputs.logits.to(torch.promote_types(outputs.logits.dtype, torch.float32))
        if self.kind in ("causal", "experts", "vision-language"):
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")

    def samples(self, count):
        return [self.sample(3 + i * 5 % 7) for i in range(count)]


def padded(samples, side="right"):
    def join(key, values):
        if values[0].is_floating_point() or not values[0].ndim:
            return torch.stack(values)
        return pad_sequence(values, True, -100 if key == "labels" else 0, side)

    return {key: join(key, [sample[key] for sample in samples]) for key in samples[0]}


def _tower(name):
    return lambda layers: small(name, layers)


_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8, "first_k_dense_replace": 0}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "n_group": 1, "topk_group": 1}
_WAVES = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "mask_time_prob": 0.0}
_WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_AUDIO = {"max_source_positions": 8, "max_target_positions": 16}
_LLAVA = {"text_config": _tower("llama"), "vision_config": _tower("clip_vision_model")}
_LLAVA |= {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1}
_OPTIONS = {
    "gpt_neo": {"attention_types": lambda layers: [[["global"], layers]]},
    "t5": {"decoder_start_token_id": 0},
    "falcon": {"num_kv_heads": 2},
    "deepseek_v3": _LATENT,
    "resnet": {"hidden_sizes": [8, 8], "depths": [1, 1], "layer_type": "basic"},
    "convnext": {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
    "swin": {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
    "llava": _LLAVA,
    "vipllava": _LLAVA | {"vision_feature_layers": [-1]},
    "whisper": _AUDIO | {"num_mel_bins": 8, "begin_suppress_tokens": None},
    "speech_to_text": _AUDIO | {"input_feat_per_channel": 8, "conv_channels": 8},
    "wav2vec2": _WAVES,
    "hubert": _WAVES,
}
_NAMES = {
    "causal": "gpt2 gpt_neo gpt_neox gptj opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 "
    "gemma3_text phi phi3 olmo2 starcoder2 stablelm cohere granite mamba",
    "experts": "mixtral qwen2_moe qwen3_moe olmoe granitemoe deepseek_v3",
    "encoder": "bert roberta distilbert albert electra modernbert",
    "classifier": "bert deberta-v2",
    "encoder-decoder": "t5 bart pegasus marian",
    "vision": "vit swin convnext dinov2 resnet",
    "vision-language": "llava vipllava",
    "speech": "whisper speech_to_text",
    "ctc": "wav2vec2 hubert",
}
ARCHITECTURES = [
    Architecture(name, kind, _OPTIONS.get(name, {}))
    for kind, names in _NAMES.items()
    for name in names.split()
]
