from django.db import models


class Order(models.Model):
    email = models.EmailField()
    quantity = models.PositiveIntegerField()
    status = models.CharField(max_length=20, default="placed")
    views = models.PositiveIntegerField(default=0)
