"""The private part of W&B that we use."""


def has_credentials() -> bool:
    """Returns whether `wandb.init` would find credentials, wherever W&B looks for them.

    The public `wandb.login` answers no while another run is open or WANDB_MODE is offline, and it
    rewrites the user's settings.
    """
    import wandb
    from wandb.sdk.lib import wbauth

    credentials = wbauth.authenticate_session(
        host=wandb.setup().settings.base_url,
        source="trainer_app",
        prompt=False,
        update_session=False,
    )
    return credentials is not None
