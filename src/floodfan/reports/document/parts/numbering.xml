{% macro heading_level(index, style, format, text) %}
<w:lvl w:ilvl="{{ index }}">
  <w:start w:val="1"/><w:numFmt w:val="{{ format }}"/><w:pStyle w:val="{{ style }}"/><w:suff w:val="space"/>
  <w:lvlText w:val="{{ text }} "/><w:lvlJc w:val="left"/>
</w:lvl>
{% endmacro %}
<w:numbering xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">
<w:abstractNum w:abstractNumId="1">
  <w:multiLevelType w:val="multilevel"/>
  {{ heading_level(0, "Heading1", "decimal", "%1") }}
  {{ heading_level(1, "Heading2", "decimal", "%1.%2") }}
  {{ heading_level(2, "Heading3", "decimal", "%1.%2.%3") }}
</w:abstractNum>
<w:abstractNum w:abstractNumId="2">
  <w:multiLevelType w:val="singleLevel"/>
  {{ heading_level(0, "AppendixHeading", "upperLetter", appendix) }}
</w:abstractNum>
<w:abstractNum w:abstractNumId="3">
  <w:multiLevelType w:val="singleLevel"/>
  <w:lvl w:ilvl="0">
    <w:start w:val="1"/><w:numFmt w:val="bullet"/><w:pStyle w:val="ListBullet"/>
    <w:lvlText w:val="•"/><w:lvlJc w:val="left"/><w:pPr><w:ind w:left="480" w:hanging="280"/></w:pPr>
  </w:lvl>
</w:abstractNum>
{% for id in [1, 2, 3] %}
<w:num w:numId="{{ id }}"><w:abstractNumId w:val="{{ id }}"/></w:num>
{% endfor %}
</w:numbering>
