"""Tiny pipelines of diffusers, each with the embeddings of its prompts."""

import torch
from diffusers_helpers import COLUMNS, FRAMES, ROWS, Recorder, diffusers, inputs, transformer

STEPS = 4
NO_ENCODERS = {"tokenizer": None, "text_encoder": None, "vae": None}


def hunyuan_video(device):
    pipe = diffusers.HunyuanVideoPipeline(
        transformer=transformer("HunyuanVideo", device),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        tokenizer_2=None,
        text_encoder_2=None,
        **NO_ENCODERS,
    )
    arguments = inputs("HunyuanVideo", device)
    return pipe, {
        "prompt_embeds": arguments["encoder_hidden_states"],
        "pooled_prompt_embeds": arguments["pooled_projections"],
        "prompt_attention_mask": arguments["encoder_attention_mask"],
    }


def guided_prompts(name, device):
    prompt, negative = inputs(name, device)["encoder_hidden_states"].split(1)
    return {"prompt_embeds": prompt, "negative_prompt_embeds": negative}


def wan(device, **components):
    components.setdefault("transformer", transformer("Wan", device))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(scheduler=scheduler, **NO_ENCODERS, **components)
    return pipe, guided_prompts("Wan", device)


def wan_with_two_transformers(device):
    """The second takes over at the second step, which is still dense."""
    return wan(device, transformer_2=transformer("Wan", device), boundary_ratio=0.9)


def wan_with_a_timestep_for_each_token(device):
    return wan(device, expand_timesteps=True)


def cogvideox(device):
    pipe = diffusers.CogVideoXPipeline(
        transformer=transformer("CogVideoX-5B", device),
        scheduler=diffusers.CogVideoXDDIMScheduler(),
        **NO_ENCODERS,
    )
    return pipe, guided_prompts("CogVideoX-5B", device)


def generate(pipe, prompts):
    pipe.set_progress_bar_config(disable=True)
    with Recorder() as recorder:
        latents = pipe(
            **prompts,
            num_frames=4 * FRAMES - 3,
            height=16 * ROWS,
            width=16 * COLUMNS,
            num_inference_steps=STEPS,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).frames
    return latents.float().cpu(), recorder.pattern
