"""The backends that come with Messenger. Each implements `messenger.transport.Transport`."""
