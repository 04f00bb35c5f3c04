"""The Python interface, for people who keep their own script, model class or collator."""
