# Images, 86M parameters.
name: google/vit-base-patch16-224
