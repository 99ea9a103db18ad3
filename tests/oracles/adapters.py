#!/usr/bin/env python3
"""Have PEFT run a tiny llama with two random LoRA adapters, and write their recipes and its logprobs to tests/fixtures/tiny.

pip install torch transformers peft
tests/oracles/adapters.py
"""

import json

import peft
import torch
import transformers
from logprobs import continuation
from tiny_models import OUT, randomize, weight

# Each adapter's settings, and the strength that it is used at.
ADAPTERS = {
    "all": ({"r": 4, "lora_alpha": 2, "target_modules": "all-linear"}, 1.0),
    "stabilized": ({"r": 9, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "k_proj"]}, 0.5),
}


def main() -> None:
    base = json.loads((OUT / "llama3.json").read_text())
    config = transformers.AutoConfig.for_model(**base["config"])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomize(model, base["damping"])
    adapters = []
    for name, (settings, strength) in ADAPTERS.items():
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, peft.LoraConfig(**settings))
        else:
            model = peft.get_peft_model(model, peft.LoraConfig(**settings), adapter_name=name)
        shapes = {
            key: list(tensor.shape) for key, tensor in peft.get_peft_model_state_dict(model, adapter_name=name).items()
        }
        tensors = {key: torch.from_numpy(weight(key, shape)) for key, shape in shapes.items()}
        peft.set_peft_model_state_dict(model, tensors, adapter_name=name)
        saved = json.loads(json.dumps(model.peft_config[name].to_dict(), default=sorted))
        adapters.append({"config": saved, "shapes": shapes, "strength": strength})
    model.base_model.set_adapter(list(ADAPTERS))
    for layer in filter(lambda module: isinstance(module, peft.tuners.lora.LoraLayer), model.modules()):
        for name, (_, strength) in ADAPTERS.items():
            layer.set_scale(name, strength)
    case = continuation(model.eval(), base["case"]["prompt"], stride=9, steps=4)
    assert all(top[0][1] - top[1][1] > 0.02 for top in case["generated"]), "a pick is a near tie"
    (OUT / "adapters.json").write_text(json.dumps({"adapters": adapters, "case": case}) + "\n")


if __name__ == "__main__":
    main()
