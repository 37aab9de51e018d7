from fastapi import APIRouter

pages = APIRouter()
reader = APIRouter()
