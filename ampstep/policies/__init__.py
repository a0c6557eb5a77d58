"""Decisions about numbers: the loss scale, clipping, decay, schedules and skips. They change no tensor."""
