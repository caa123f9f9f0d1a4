"""What transformers 5 calls a module once it has loaded it.

It renames the keys of some model types, but not the modules that a quantization config or an adapter
names. A module that is named as it is stored is then skipped, and keeps its random initial values.
"""

import re
from collections.abc import Mapping

from shardax.aliases import Parsed

_Renames = tuple[tuple[str, str], ...]

_BLOCK: _Renames = (
    (r"attention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)$", r"attention.\1_proj"),
    (r"attention\.output\.dense$", "attention.o_proj"),
    (r"intermediate\.dense$", "mlp.fc1"),
    (r"output\.dense$", "mlp.fc2"),
)
_VIT: _Renames = ((r"encoder\.layer\.", "layers."), *_BLOCK)
_BESIDE_A_TOWER: _Renames = (
    (r"^language_model\.lm_head", "lm_head"),
    (r"^language_model\.model", "model.language_model"),
    (r"^vision_tower(\.vision_model)?", "model.vision_tower"),
    (r"^multi_modal_projector", "model.multi_modal_projector"),
)
_TEXT_ALONE: _Renames = ((r"^model\.language_model\.", "model."),)

_KNOWN: dict[str, _Renames] = {
    **dict.fromkeys(("vit", "deit", "beit", "ijepa", "vivit", "audio-spectrogram-transformer"), _VIT),
    **dict.fromkeys(("gemma3", "llava", "mistral3", "paligemma"), _BESIDE_A_TOWER),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "gemma3n_text"), _TEXT_ALONE),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), _BLOCK[:2]),
    "swin": _BLOCK,
    "gpt_neox": ((r"^embed_out$", "lm_head"),),
}
# These were published without the prefix that their classes with a head give the base model.
_BASE_PREFIXES = {
    "gpt2": "transformer.",
    "openai-gpt": "transformer.",
    "bloom": "transformer.",
    "opt": "model.",
}
# The other types whose linear layers transformers 5.27 renames.
_OTHERS = """
altclip altclip_vision_model apertus1p5_text aria audioflamingo3 axk2 aya_vision bailing_hybrid
chinese_clip_vision_model clip_text_model clip_vision_model clipseg_text_model clipseg_vision_model cohere_asr
cohere_asr_v2 colqwen2 conditional_detr cosmos3_edge cosmos3_omni d_fine deepseek_ocr2 deepseek_v4 deformable_detr
detr dinov3_convnext dinov3_vit dory dots3_note dots3_note_audio_encoder dots3_note_vision_encoder emu3 ergo
ernie4_5_vl_moe esm evolla exaone flint fuyu gemma4_unified glm5_next glm5_next_text glmasr got_ocr2
gradium_phonon_tts granite_speech granite_speech_plus gte hrm_text hunyuan_vl hy_v3 hy_v4 hy_v4_vl hy_v4_vl_text
hyperclovax_vision_v2 inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model internvl jev
jina_embeddings_v3 kimi_k25 kimi_linear lara_mini lfm3 lfm3_vl_vision liquid_codec llava_next llava_next_video
llava_onevision llava_onevision1_5 llava_onevision1_5_vision lw_detr maskformer metaclip_2_text_model
metaclip_2_vision_model mimi mimi_decoder mimi_encoder minicpm5_moe minimax_m3_vl mistral_large4 mistral_large4_text
mlcd mllama molmo2 molmo2_text molmo3 molmo3_text molmo3_vision musicflamingo nemo_speechlm nemotron_h nomic_bert
ovis2_5 paddleocr_vl param2moe phimoe pi0 pi05 pixio pp_chart2table pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4
qianfan_ocr qwen2_5_omni_thinker qwen2_5_vl qwen2_audio qwen2_vl qwen3_omni_moe_thinker qwen4_exp_text qwen4_moe_text
qwen4_text radio rf_detr rt_detr rt_detr_v2 sam3_tracker sam3_tracker_video sapiens2 sarvam_moe segformer shieldgemma2
siglip2_text_model siglip2_vision_model siglip_text_model siglip_vision_model step3p5_vision step3p7 t5gemma2_encoder
timesfm2_5 timm_wrapper tipsv2 tipsv2_dpt tipsv2_text_model tipsv2_vision_model ultrabert ultravbert unlimited_ocr
unlimited_ocr_vision_encoder vibevoice_asr video_llava vipllava vit_mae vit_msn voxtral voxtral_realtime
xclip_text_model xclip_vision_model yolos
"""
RENAMED_TYPES = frozenset((*_KNOWN, *_OTHERS.split()))


def loaded_name(module: str, config: Mapping[str, Parsed] | None) -> str:
    """Returns the name in a loaded model of the module that is stored as `module`."""
    for pattern, replacement in _KNOWN.get(_model_type(config), ()):
        module = re.sub(pattern, replacement, module)
    return module


def name_in_class(module: str, config: Mapping[str, Parsed] | None) -> str:
    """Returns the module's name in the class that the config names, which may put a prefix before the base model."""
    name = loaded_name(module, config)
    prefix = _BASE_PREFIXES.get(_model_type(config), "")
    has_head = re.search("For[A-Z]|LMHead", str((config or {}).get("architectures")))
    is_of_base = not name.startswith((prefix, "lm_head", "score", "classifier"))
    return prefix + name if has_head and is_of_base else name


def loaded_names(module: str, config: Mapping[str, Parsed] | None) -> list[str]:
    """Returns its stored name, and those that it gets when the model or only a part of it is loaded."""
    part_configs = [{"model_type": kind} for kind in _part_types(config)]
    names = [loaded_name(module, candidate) for candidate in (config, *part_configs)]
    return list(dict.fromkeys((module, *names)))


def unknown_renames(config: Mapping[str, Parsed] | None) -> str | None:
    """Returns the model type, of the config or a part of it, whose renames `loaded_name` does not know, or None."""
    model_type = _model_type(config)
    if model_type in _KNOWN:
        return None
    # Parts of these types are renamed only when they are loaded without the rest.
    exempt = ("_text", "_text_model", "_vision_model")
    parts = [kind for kind in _part_types(config) if not kind.endswith(exempt)]
    return next((kind for kind in (model_type, *parts) if kind in RENAMED_TYPES), None)


def _model_type(config: Mapping[str, Parsed] | None) -> str:
    return str((config or {}).get("model_type"))


def _part_types(config: Mapping[str, Parsed] | None) -> list[str]:
    return [_model_type(part) for part in (config or {}).values() if isinstance(part, Mapping)]
