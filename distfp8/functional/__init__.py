"""The autograd Functions, composed from steps that know nothing of autograd."""
