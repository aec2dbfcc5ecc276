"""Adapting a trained model to a later recording: what fine-tuning, a new session and NoMAD share."""
