"""Creates timm models, and reports an unknown name or a failed download as an `InputError`."""

from typing import Any

from micl.errors import InputError


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    import timm

    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'. Set backbone.name to one of timm.list_pretrained().")
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub client has no common base class for its failures.
        raise InputError(
            f"Could not download the weights of '{name}': {str(error).splitlines()[0]}\n"
            "Check the name and the network, or run `micl prepare` on a machine with network access that "
            "shares this machine's Hugging Face cache (HF_HOME)."
        ) from error
