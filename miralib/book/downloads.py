"""The pretrained networks that each chapter may download, so that it can say so as it begins."""

DINO, RESNET_18 = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
RESNET_50, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
MEGABYTES = {DINO: 88, RESNET_18: 47, RESNET_50: 102, MINILM: 92}
# Every other chapter needs at most DINO, with which a codec reads frames.
BY_CHAPTER = {
    **dict.fromkeys(["01_play", "02_game", "08_kernels"], ()),
    **dict.fromkeys(["03_codec", "19_decoder", "29_own_game"], (DINO, RESNET_18)),
    "09_distances": (DINO, RESNET_18, RESNET_50),
    "27_intentions": (DINO, MINILM),
}


def announcement(chapter: str, rerun: bool) -> str:
    """What that chapter may still have to download on this machine, in words. It can be empty."""
    from huggingface_hub import try_to_load_from_cache

    lacking = [
        f"{name} ({MEGABYTES[name]} MB)"
        for name in (MEGABYTES if rerun else BY_CHAPTER.get(chapter, (DINO,)))
        if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str)
    ]
    words = [f"It may download, once, from Hugging Face: {', '.join(lacking)}."] if lacking else []
    if rerun:
        words.append("A rerun may need more networks: `miralib fetch --reruns` gets all 2.5 GB.")
    return " ".join(words)
