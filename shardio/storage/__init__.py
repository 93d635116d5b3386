"""Files on disks and on servers, behind one interface. Other packages start from folder.py."""
