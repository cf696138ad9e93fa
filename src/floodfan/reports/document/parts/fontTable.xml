<?xml version="1.0" encoding="UTF-8" standalone="yes"?>
{# A machine that lacks a font selects its substitute by these properties. Charset 86 is GB 2312. #}
<w:fonts xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">
<w:font w:name="Times New Roman"><w:charset w:val="00"/><w:family w:val="roman"/><w:pitch w:val="variable"/></w:font>
<w:font w:name="宋体">
  <w:altName w:val="SimSun"/><w:charset w:val="86"/><w:family w:val="roman"/><w:pitch w:val="variable"/>
</w:font>
<w:font w:name="黑体">
  <w:altName w:val="SimHei"/><w:charset w:val="86"/><w:family w:val="swiss"/><w:pitch w:val="variable"/>
</w:font>
</w:fonts>
