"""What a long episode costs to read, export, archive and train on."""
