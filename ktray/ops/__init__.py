"""The arithmetic of a stage other than attention, per device."""
